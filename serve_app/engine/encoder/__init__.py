"""The encoder's pass, which is a row's first phase. For BERT and its kin it is the only one."""
