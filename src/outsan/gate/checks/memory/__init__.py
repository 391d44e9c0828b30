"""What the job will need of memory."""
