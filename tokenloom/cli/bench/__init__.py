"""`tokenloom bench`: loads a deployment and reports what its callers would see."""
