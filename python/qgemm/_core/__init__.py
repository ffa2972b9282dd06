"""What a GEMM is made of: formats, operands, epilogues and group layouts, each described once.

Every other package builds on these modules, and they import none of the others.
"""
