"""What `doctor` checks: the installation, and the self-test."""
