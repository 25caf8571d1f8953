"""Each judge turns what ran into a judgement. None runs anything, and none prints."""
