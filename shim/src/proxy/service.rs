//! A tower service that many calls share. Unlike tower's boxed ones, it is not copied for each.

use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;

type Answer<Res, E> = BoxFuture<'static, Result<Res, E>>;

pub struct Shared<Req, Res, E>(Arc<dyn Fn(Req) -> Answer<Res, E> + Send + Sync>);

impl<Req, Res, E> Shared<Req, Res, E> {
    pub fn new(answer: impl Fn(Req) -> Answer<Res, E> + Send + Sync + 'static) -> Self {
        Self(Arc::new(answer))
    }

    /// It is always ready, so this needs no `poll_ready`.
    pub fn answer(&self, request: Req) -> Answer<Res, E> {
        self.0(request)
    }
}

impl<Req, Res, E> Clone for Shared<Req, Res, E> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<Req, Res, E> tower::Service<Req> for Shared<Req, Res, E> {
    type Response = Res;
    type Error = E;
    type Future = Answer<Res, E>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), E>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Req) -> Self::Future {
        self.answer(request)
    }
}
