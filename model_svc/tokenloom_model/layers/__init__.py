"""The parts that models are made of. Each loads its own weights and declares its own cache."""
