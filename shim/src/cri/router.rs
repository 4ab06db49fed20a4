//! Picks the route for a call by its method.

use crate::proxy::{Request, Route};

type Condition = Box<dyn Fn(&Request) -> bool + Send + Sync>;

pub(crate) struct Router {
    routes: Vec<(&'static str, Condition, Route)>,
    runtime: Route,
    images: Route,
}

/// The method of a call to the CRI, as in `RuntimeService/Version`. Kubelets before 1.26 may speak
/// v1alpha2, whose fields match.
pub(super) fn method(request: &Request) -> &str {
    let mut versions = ["/runtime.v1.", "/runtime.v1alpha2."].into_iter();
    versions
        .find_map(|version| request.uri().path().strip_prefix(version))
        .unwrap_or_default()
}

impl Router {
    /// Calls that have no route of their own take one of these two, by their service.
    pub(crate) fn new(runtime: Route, images: Route) -> Self {
        Self {
            routes: Vec::new(),
            runtime,
            images,
        }
    }

    pub(crate) fn route(&mut self, method: &'static str, route: Route) {
        self.route_if(method, |_| true, route);
    }

    /// Of the routes for one method, a call takes the first whose condition holds.
    pub(crate) fn route_if(
        &mut self,
        method: &'static str,
        condition: impl Fn(&Request) -> bool + Send + Sync + 'static,
        route: Route,
    ) {
        self.routes.push((method, Box::new(condition), route));
    }

    pub(crate) fn finish(self) -> Route {
        Route::new(move |request| self.find(&request).answer(request))
    }

    fn find(&self, request: &Request) -> &Route {
        let called = method(request);
        match self
            .routes
            .iter()
            .find(|(method, applies, _)| *method == called && applies(request))
        {
            Some((_, _, route)) => route,
            None if called.starts_with("ImageService/") => &self.images,
            None => &self.runtime,
        }
    }
}
