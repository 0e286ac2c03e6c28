from sparring.credit.estimator import check_trainable as check_trainable
