"""What faults and load cost. These sections start clusters of their own and have no peers."""
