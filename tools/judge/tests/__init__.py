"""Each test spoils a right call in one way, and expects exactly that flaw."""
