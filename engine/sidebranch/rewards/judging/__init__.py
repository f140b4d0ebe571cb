"""LLM-as-a-judge rewards: a chat model is asked about a response, and its answers' probabilities give the score."""
