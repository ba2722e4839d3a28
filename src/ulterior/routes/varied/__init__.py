"""Models in which rewards differ among journeys, or scales among links.

`segments` groups the journeys by their features, `travel` solves for them, and `likelihood` fits.
"""
