"""What a penalty remembers. Every change makes a new state, so a failure loses nothing."""
