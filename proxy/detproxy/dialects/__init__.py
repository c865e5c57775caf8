"""Wire formats: reading requests and answers, and converting between forms. No I/O."""
