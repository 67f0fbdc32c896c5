"""What is kept on disk between processes, and the formats of those files."""
