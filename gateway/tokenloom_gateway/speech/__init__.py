"""The life of a transcription: from samples, window by window, to segments."""
