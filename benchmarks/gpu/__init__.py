"""What `make gpu-report` runs. It needs no network and no checkpoint."""
