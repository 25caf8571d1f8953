"""What each mode takes and promises. These files load while a spec is parsed, so none imports torch."""
