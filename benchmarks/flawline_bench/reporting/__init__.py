"""JSON reports, Markdown tables and plots."""
