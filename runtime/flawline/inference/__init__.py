"""The backend protocol, the parity check, and scheduling of frames."""
