"""`tokenloom batch`: from a file of prompts to a file of answers. docs/batch.md has the formats."""
