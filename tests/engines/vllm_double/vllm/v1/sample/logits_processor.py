AdapterLogitsProcessor = object
