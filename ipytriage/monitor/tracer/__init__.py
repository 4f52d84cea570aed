"""The part of the monitor process that uses ptrace: it follows, stops, copies and revives processes."""
