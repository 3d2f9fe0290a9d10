add_test(NAME packed-attention COMMAND tessera-packed-attention)
