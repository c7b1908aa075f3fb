"""From records to tokens and batches: what the processor and the collator are built from."""
