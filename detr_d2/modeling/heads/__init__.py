"""What reads the decoder's output."""
