"""The handshake with the PLC."""
