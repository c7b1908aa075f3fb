"""Models that are not ours, asked one record at a time: System One servers and chat models."""
