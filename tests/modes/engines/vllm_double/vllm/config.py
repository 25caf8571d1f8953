from dataclasses import make_dataclass

CompilationConfig = make_dataclass("CompilationConfig", ["mode", "cudagraph_mode", "cudagraph_capture_sizes"])
