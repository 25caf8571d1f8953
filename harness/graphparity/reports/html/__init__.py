"""One page that works offline. Users' text reaches it only as JSON, and the DOM only as text."""
