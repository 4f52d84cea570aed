"""What the proxy, the child kernel and the monitor all need. It uses only the standard library."""
