"""Everything between a raw observation and a legal action."""
