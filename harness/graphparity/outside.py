"""The names of other projects' packages and variables, which the core needs and does not import."""

PACKAGES = ("graphparity", "graphparity_modes")
# Absent, these are never a project's own extension.
USUAL_PACKAGES = ("triton", "torchao", "flash_attn", "flashinfer", "xformers", "vllm", "sglang", "peft")
# How the variables begin that are settings of torch, an engine or a math library.
SETTING_PREFIXES = (
    *("VLLM_", "SGLANG_", "SGL_", "GGML_", "TORCH", "PYTORCH_", "TRITON_", "CUDA_", "CUBLAS_", "CUDNN_"),
    *("NCCL_", "HIP_", "ROCM_", "OMP_", "KMP_", "MKL_", "ONEDNN_", "DNNL_", "ATEN_"),
)
# These caches are keyed on a graph and on torch's own code, and hide an edit of any other compiler code.
UNCACHED_COMPILERS = {
    "TORCHINDUCTOR_FX_GRAPH_CACHE": "0",
    "TORCHINDUCTOR_FX_GRAPH_REMOTE_CACHE": "0",
    "TORCHINDUCTOR_AUTOGRAD_CACHE": "0",
    "TORCHINDUCTOR_AUTOGRAD_REMOTE_CACHE": "0",
    "TRITON_ALWAYS_COMPILE": "1",
    "VLLM_DISABLE_COMPILE_CACHE": "1",
}
