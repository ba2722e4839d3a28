"""Work shared among Ray workers."""
