//! Merges the lists of several servers into one, in which every name routes to exactly one server.
//!
//! A server that has exited keeps its names reserved, so that other servers' names stay stable and never receive its
//! calls.

use std::{
    cell::RefCell,
    cmp::Reverse,
    collections::{HashMap, HashSet, VecDeque, hash_map::Entry},
    rc::Rc,
};

use sentinel_core::policy::mcp::McpServerId;
use sentinel_util::random;
use serde_json::{Map, Value, json, value::RawValue};
use tokio::{sync::Mutex, task::spawn_local, time::Instant};

use super::{line_io::MAX_LINE_BYTES, server::McpUpstreamServer};
use crate::message::{JsonRpcMessage, get_raw_value, replace_raw_value};

/// The maximum number of pages fetched for one list. Fetching also stops after [`MAX_LINE_BYTES`] in total.
const MAX_LIST_PAGES: usize = 1_000;
/// The number of recent tasks whose server is remembered.
const MAX_TRACKED_TASKS: usize = 4_096;

/// The lists that an MCP server can offer.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum McpListKind {
    Tools,
    Prompts,
    Resources,
    Templates,
    Tasks,
}

/// The names that MCP uses for one kind of list.
struct ListProtocolNames {
    /// The method that fetches the list.
    method: &'static str,
    /// The field of the result that holds the items.
    result_field: &'static str,
    /// The field that identifies an item.
    item_key: &'static str,
    /// The notification that the list has changed.
    changed_method: &'static str,
}

impl McpListKind {
    pub(crate) const ALL: [Self; 5] = [Self::Tools, Self::Prompts, Self::Resources, Self::Templates, Self::Tasks];

    fn protocol_names(self) -> ListProtocolNames {
        let resources_changed = "notifications/resources/list_changed";
        let [method, result_field, item_key, changed_method] = match self {
            Self::Tools => ["tools/list", "tools", "name", "notifications/tools/list_changed"],
            Self::Prompts => ["prompts/list", "prompts", "name", "notifications/prompts/list_changed"],
            Self::Resources => ["resources/list", "resources", "uri", resources_changed],
            Self::Templates => ["resources/templates/list", "resourceTemplates", "uriTemplate", resources_changed],
            Self::Tasks => ["tasks/list", "tasks", "taskId", ""],
        };
        ListProtocolNames { method, result_field, item_key, changed_method }
    }

    pub(crate) fn from_list_method(method: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|kind| kind.protocol_names().method == method)
    }

    pub(crate) fn result_field(self) -> &'static str {
        self.protocol_names().result_field
    }

    pub(crate) fn capability(self) -> &'static str {
        self.protocol_names().method.split('/').next().unwrap_or_default()
    }

    /// Returns the prefix that marks a name as belonging to the server `id`.
    fn format_prefix(self, id: &McpServerId) -> String {
        match self {
            Self::Tools | Self::Prompts => format!("{id}__"),
            // The result must remain a valid URI, whose scheme is lower case and has no `_`.
            Self::Resources | Self::Templates => format!("mcp-{}+", id.as_str().to_lowercase().replace('_', ".")),
            Self::Tasks => String::new(),
        }
    }
}

struct McpListItem {
    upstream_name: String,
    json: String,
}

#[derive(Default)]
struct McpListCache {
    /// The last list from each server, by server index.
    items_by_server: HashMap<usize, Vec<McpListItem>>,
    /// Maps each name shown to the client to the server's index and the server's own name for the item.
    routes_by_name: HashMap<String, (usize, String)>,
}

impl McpListCache {
    /// Routes `uri` by the literal prefixes of the URI templates in this cache. An exact match wins, then the longest
    /// prefix, then the first server. Returns the server's index and `uri` without the server prefix.
    fn match_template(&self, uri: &str) -> Option<(usize, String)> {
        let candidates = self.routes_by_name.iter().filter_map(|(template, (server_index, upstream_template))| {
            let literal_prefix = template.split('{').next().filter(|prefix| uri.starts_with(prefix))?;
            let upstream_uri = uri.get(template.len() - upstream_template.len()..)?;
            let rank = (template == uri, literal_prefix.len(), Reverse(*server_index));
            Some((rank, upstream_uri))
        });
        let ((_, _, Reverse(server_index)), upstream_uri) = candidates.max()?;
        Some((server_index, upstream_uri.to_owned()))
    }
}

/// The merged lists of all servers, and the routes derived from them.
pub(crate) struct McpCatalog {
    servers: Vec<Rc<McpUpstreamServer>>,
    /// Whether every tool name gets its server's prefix, even if no other server uses that name.
    always_prefix: bool,
    /// The capabilities of each server that has reported them, by server index.
    capabilities: RefCell<HashMap<usize, Value>>,
    caches: RefCell<HashMap<McpListKind, McpListCache>>,
    /// Recent task IDs with their servers, newest first.
    tasks: RefCell<VecDeque<(String, Rc<McpUpstreamServer>)>>,
    /// Makes concurrent calls for an unknown name share one refresh, and keeps them in order.
    refresh_lock: Mutex<()>,
}

impl McpCatalog {
    pub(crate) fn new(servers: &[Rc<McpUpstreamServer>], always_prefix: bool) -> Self {
        Self {
            servers: servers.to_vec(),
            always_prefix,
            capabilities: RefCell::default(),
            caches: RefCell::default(),
            tasks: RefCell::default(),
            refresh_lock: Mutex::default(),
        }
    }

    /// Fetches the list of `kind` from every server, and returns the JSON of the items of those still running.
    pub(crate) async fn list_items(&self, kind: McpListKind, request: &JsonRpcMessage) -> Vec<String> {
        let params = request.get_value(&["params"]).as_object().cloned().unwrap_or_default();
        self.refresh(kind, params).await
    }

    /// Returns the server that the client-visible `name` routes to, with that server's name for the item. An unknown
    /// name causes a refresh.
    pub(crate) async fn resolve_name(
        &self,
        kind: McpListKind,
        name: &str,
        request: &JsonRpcMessage,
    ) -> Option<(Rc<McpUpstreamServer>, String)> {
        if let Some(route) = self.resolve_cached_name(kind, name) {
            return Some(route);
        }
        let _lock = self.refresh_lock.lock().await;
        // Forward only the protocol's own metadata. The rest, such as a payment, is meant for a single server.
        let mut meta = request.get_value(&["params", "_meta"]).as_object().cloned().unwrap_or_default();
        meta.retain(|key, _| key.starts_with("io.modelcontextprotocol/"));
        let mut params = Map::new();
        if !meta.is_empty() {
            params.insert("_meta".into(), meta.into());
        }

        let mut list_kinds = vec![kind];
        if kind == McpListKind::Resources {
            list_kinds.push(McpListKind::Templates);
        }
        for list_kind in list_kinds {
            if self.resolve_cached_name(kind, name).is_none() {
                self.refresh(list_kind, params.clone()).await;
            }
        }
        self.resolve_cached_name(kind, name)
    }

    fn resolve_cached_name(&self, kind: McpListKind, name: &str) -> Option<(Rc<McpUpstreamServer>, String)> {
        let caches = self.caches.borrow();
        let (server_index, upstream_name) = match caches.get(&kind).and_then(|cache| cache.routes_by_name.get(name)) {
            Some(route) => route.clone(),
            None if kind == McpListKind::Resources => caches.get(&McpListKind::Templates)?.match_template(name)?,
            None => return None,
        };
        Some((self.servers[server_index].clone(), upstream_name))
    }

    /// Fetches the list of `kind` from every capable server concurrently, and returns the merged items. A server that
    /// does not respond keeps its previous list.
    async fn refresh(&self, kind: McpListKind, params: Map<String, Value>) -> Vec<String> {
        let mut fetches = Vec::new();
        for (server_index, server) in self.servers.iter().enumerate() {
            let is_capable = self
                .capabilities
                .borrow()
                .get(&server_index)
                .is_none_or(|capabilities| capabilities.get(kind.capability()).is_some());
            if is_capable {
                fetches.push((server_index, spawn_local(fetch_all_pages(server.clone(), kind, params.clone()))));
            }
        }

        let mut fetched_lists = Vec::new();
        for (server_index, fetch) in fetches {
            if let Ok(Some(items)) = fetch.await {
                fetched_lists.push((server_index, items));
            }
        }

        let mut caches = self.caches.borrow_mut();
        let cache = caches.entry(kind).or_default();
        cache.items_by_server.extend(fetched_lists);
        self.rebuild_routes(kind, cache)
    }

    /// Assigns a unique client-visible name to each item in `cache`, and returns the JSON of the available items.
    fn rebuild_routes(&self, kind: McpListKind, cache: &mut McpListCache) -> Vec<String> {
        let McpListCache { items_by_server, routes_by_name } = cache;
        let mut servers_by_name = HashMap::<&str, HashSet<usize>>::new();
        for (server_index, items) in items_by_server.iter() {
            for item in items {
                servers_by_name.entry(&item.upstream_name).or_default().insert(*server_index);
            }
        }
        let prefixes: Vec<_> = self.servers.iter().map(|server| kind.format_prefix(&server.config.id)).collect();

        let mut visible_items = Vec::new();
        routes_by_name.clear();
        for (server_index, server) in self.servers.iter().enumerate() {
            for McpListItem { upstream_name, json } in items_by_server.get(&server_index).into_iter().flatten() {
                // A name that starts with another server's prefix could otherwise intercept that server's calls.
                let has_foreign_prefix = prefixes
                    .iter()
                    .enumerate()
                    .any(|(index, prefix)| index != server_index && upstream_name.starts_with(prefix));
                let needs_prefix = servers_by_name[upstream_name.as_str()].len() > 1
                    || has_foreign_prefix
                    || (self.always_prefix && kind == McpListKind::Tools);
                let visible_name = if needs_prefix {
                    format!("{}{upstream_name}", prefixes[server_index])
                } else {
                    upstream_name.clone()
                };
                let Entry::Vacant(route) = routes_by_name.entry(visible_name) else { continue };
                if server.ensure_available().is_ok() {
                    visible_items.push(if needs_prefix {
                        replace_raw_value(json, &[kind.protocol_names().item_key], &json!(route.key()))
                    } else {
                        json.clone()
                    });
                }
                route.insert((server_index, upstream_name.clone()));
            }
        }
        visible_items
    }

    pub(crate) fn record_capabilities(&self, server: &Rc<McpUpstreamServer>, capabilities: &Value) {
        if let Some(server_index) = self.servers.iter().position(|candidate| Rc::ptr_eq(candidate, server)) {
            self.capabilities.borrow_mut().insert(server_index, capabilities.clone());
        }
    }

    /// Returns the notifications to send when the server at `server_index` exits.
    pub(crate) fn get_list_changed_methods(&self, server_index: usize) -> HashSet<&'static str> {
        let has_items =
            |cache: &McpListCache| cache.items_by_server.get(&server_index).is_some_and(|items| !items.is_empty());
        let caches = self.caches.borrow();
        caches
            .iter()
            .filter(|(kind, cache)| **kind != McpListKind::Tasks && has_items(cache))
            .map(|(kind, _)| kind.protocol_names().changed_method)
            .collect()
    }

    /// Returns the client-visible form of a server's `upstream_uri`, if that form is prefixed.
    pub(crate) fn get_prefixed_resource_uri(&self, server_index: usize, upstream_uri: &str) -> Option<String> {
        let prefixed = McpListKind::Resources.format_prefix(&self.servers[server_index].config.id) + upstream_uri;
        let (_, resolved_uri) = self.resolve_cached_name(McpListKind::Resources, &prefixed)?;
        (resolved_uri == upstream_uri).then_some(prefixed)
    }

    /// Remembers that `server` owns the task that `response` names, if it names one.
    pub(crate) fn record_task(&self, server: &Rc<McpUpstreamServer>, response: &JsonRpcMessage) {
        if !response.text.contains("taskId") {
            return;
        }
        let task =
            response.get_string(&["result", "task", "taskId"]).or_else(|| response.get_string(&["result", "taskId"]));
        if let Some(task) = task
            && self.find_task_server(&task).is_none()
        {
            let mut tasks = self.tasks.borrow_mut();
            tasks.truncate(MAX_TRACKED_TASKS - 1);
            tasks.push_front((task, server.clone()));
        }
    }

    pub(crate) fn find_task_server(&self, task: &str) -> Option<Rc<McpUpstreamServer>> {
        let recorded_server = self.tasks.borrow().iter().find(|(id, _)| id == task).map(|(_, server)| server.clone());
        recorded_server.or_else(|| Some(self.resolve_cached_name(McpListKind::Tasks, task)?.0))
    }
}

/// Fetches every page of a list from `server`. Returns `None` if it fails or exceeds the server's start timeout.
async fn fetch_all_pages(
    server: Rc<McpUpstreamServer>,
    kind: McpListKind,
    mut params: Map<String, Value>,
) -> Option<Vec<McpListItem>> {
    let ListProtocolNames { method, result_field, item_key, .. } = kind.protocol_names();
    let start_time = Instant::now();
    let mut items = Vec::new();
    let mut total_bytes = 0;
    for _ in 0..MAX_LIST_PAGES {
        let request =
            JsonRpcMessage::request(json!(format!("sentinel-{}", random::generate_hex::<8>())), method, json!(params));
        let timeout = server.config.start_timeout.saturating_sub(start_time.elapsed());
        // `wait_for_response` pauses while the server waits for the client, but the other servers' lists cannot wait
        // for that.
        let response =
            tokio::time::timeout(timeout, server.send_request(&request).ok()?.wait_for_response(timeout)).await;
        let Ok(Ok(response)) = response else {
            tracing::warn!(event = "server_timeout", "[{}] No answer to {method}.", server.config.id);
            return None;
        };
        let page: Vec<&RawValue> = serde_json::from_str(response.get_raw(&["result", result_field])?).ok()?;
        let parse_item = |json: &str| {
            Some(McpListItem {
                upstream_name: serde_json::from_str(get_raw_value(json, &[item_key])?).ok()?,
                json: json.into(),
            })
        };
        items.extend(page.into_iter().filter_map(|raw| parse_item(raw.get())));
        total_bytes += response.text.len();
        match response.get_string(&["result", "nextCursor"]) {
            Some(cursor) if total_bytes < MAX_LINE_BYTES => params.insert("cursor".into(), cursor.into()),
            _ => break,
        };
    }
    Some(items)
}
