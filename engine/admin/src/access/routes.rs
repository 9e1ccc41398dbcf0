//! A router on which every route is guarded.

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::middleware::from_fn_with_state;
use axum::routing::MethodRouter;

use super::{Access, guard};

pub(crate) struct Routes<S = ()> {
    router: Router<S>,
    paths: Vec<String>,
}

impl<S: Clone + Send + Sync + 'static> Routes<S> {
    pub fn new() -> Self {
        Self {
            router: Router::new(),
            paths: Vec::new(),
        }
    }

    /// A path may be given again, with other methods and another rule.
    pub fn route(mut self, path: &str, methods: MethodRouter<S>, who: impl Into<Access>) -> Self {
        let guarded = methods.layer(from_fn_with_state(who.into(), guard));
        self.router = self.router.route(path, guarded);
        self.paths.push(path.into());
        self
    }

    pub fn merge(mut self, other: Self) -> Self {
        self.router = self.router.merge(other.router);
        self.paths.extend(other.paths);
        self
    }

    pub fn with_bodies_up_to(mut self, bytes: usize) -> Self {
        self.router = self.router.layer(DefaultBodyLimit::max(bytes));
        self
    }

    pub fn into_router(self, state: S) -> Router {
        self.router.with_state(state)
    }

    pub fn into_paths(self) -> Vec<String> {
        self.paths
    }
}
