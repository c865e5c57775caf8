"""Keys, pins and judgements of answers. No I/O."""
