"""Placeholder."""

FnSpecs = None
InFlexData = None
OutFlexData = None
PostprocessFn = None
reduce = None
