//! Reads a list a page at a time.

use std::time::Duration;

use anyhow::{Context, Result};
use http::StatusCode;
use kube::api::ListParams;
use kube::core::{ListMeta, Request};
use kube::{Client, Resource};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

const PAGE: u32 = 250;
/// The API server itself gives up on a list after a minute.
const TIMEOUT: Duration = Duration::from_secs(90);

pub(super) struct Pages<'a> {
    client: &'a Client,
    plural: String,
    request: Request,
    /// It is `None` after the last page.
    params: Option<ListParams>,
}

#[derive(Deserialize)]
struct Page<T> {
    metadata: ListMeta,
    /// Go writes an empty list as null.
    items: Option<Vec<T>>,
}

impl<'a> Pages<'a> {
    pub(super) fn of<K: Resource<DynamicType = ()>>(
        client: &'a Client,
        namespace: Option<&str>,
        labels: &str,
    ) -> Self {
        Self {
            client,
            plural: K::plural(&()).into(),
            request: Request::new(K::url_path(&(), namespace)),
            params: Some(ListParams::default().labels(labels).limit(PAGE)),
        }
    }

    pub(super) async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<Vec<T>>> {
        let Some(params) = self.params.take() else {
            return Ok(None);
        };
        let page = self
            .fetch(&params)
            .await
            .with_context(|| format!("cannot list {}", self.plural))?;
        let token = page.metadata.continue_.filter(|token| !token.is_empty());
        self.params = token.map(|token| params.continue_token(&token));
        Ok(Some(page.items.unwrap_or_default()))
    }

    async fn fetch<T: DeserializeOwned>(&self, params: &ListParams) -> Result<Page<T>> {
        let answer = timeout(TIMEOUT, self.client.request(self.request.list(params)?)).await;
        match answer.context("the API server does not answer")? {
            // After five minutes, the server goes on only with the objects as they are by then.
            Err(kube::Error::Api(status))
                if status.code == StatusCode::GONE
                    && status
                        .metadata
                        .as_ref()
                        .is_some_and(|list| list.continue_.is_some()) =>
            {
                Ok(Page {
                    metadata: status.metadata.unwrap_or_default(),
                    items: None,
                })
            }
            page => Ok(page?),
        }
    }
}
