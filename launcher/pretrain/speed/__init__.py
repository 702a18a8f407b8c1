"""Making a run fast: choosing how, checking each fast path against its plain twin, and falling back."""
