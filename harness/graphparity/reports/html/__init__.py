"""The HTML report: one offline page. Users' text reaches it only as JSON, and the DOM only as text."""
