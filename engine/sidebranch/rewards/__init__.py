"""One module for each kind of reward. A reward renders texts, submits requests, and reduces their results."""
