"""The built-in workers, one package each: context, memory, infer, interaction and retrieval."""
