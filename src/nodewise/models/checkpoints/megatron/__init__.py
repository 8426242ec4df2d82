"""What a Megatron checkpoint holds, whoever wrote it. Nothing here needs torch."""
