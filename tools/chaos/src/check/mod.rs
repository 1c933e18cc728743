//! The checker. It knows the script's record, what the API server shows and what the simulated
//! clouds hold, and none of the controller's code.

mod clouds;
mod objects;
mod progress;
mod rest;
mod view;

pub(crate) use self::{
    clouds::{belongings, guard},
    progress::{Onset, RESUME_LIMIT},
    rest::{await_rest, leftovers, shortfall},
    view::View,
};
