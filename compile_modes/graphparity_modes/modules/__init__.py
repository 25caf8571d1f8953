"""Each module on its own input: the candidate's are recorded, and the plain ones are run on the recording."""
