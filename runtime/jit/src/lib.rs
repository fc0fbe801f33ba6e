//! The binary cache, tuning tables and the choice of a schedule.
