"""Methods that fit a proposal, then call an estimator."""
