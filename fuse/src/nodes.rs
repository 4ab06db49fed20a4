//! The files that the kernel knows of, from their lookup until it forgets them.

use std::collections::HashMap;
use std::sync::Arc;

use fuser::INodeNo;
use rustix::fs::FileType;

use crate::node::{Key, Node};

/// Above this weight the kernel is made to forget the files that are not in use.
const MOST: usize = 32_768;

pub(crate) struct Nodes {
    root: Arc<Node>,
    /// Each with the number of its lookups.
    by_id: HashMap<INodeNo, (Arc<Node>, u64)>,
    ids: HashMap<Key, INodeNo>,
    generations: u64,
    weight: usize,
    added_since_pruning: usize,
}

/// A directory also takes a file descriptor.
fn weight(node: &Node) -> usize {
    if node.kind == FileType::Directory {
        4
    } else {
        1
    }
}

impl Nodes {
    pub(crate) fn new(root: Arc<Node>) -> Self {
        Self {
            root,
            by_id: HashMap::new(),
            ids: HashMap::new(),
            generations: 0,
            weight: 0,
            added_since_pruning: 0,
        }
    }

    pub(crate) fn get(&self, id: INodeNo) -> Option<Arc<Node>> {
        let node = self.by_id.get(&id).map(|(node, _)| node);
        node.or((id == INodeNo::ROOT).then_some(&self.root))
            .cloned()
    }

    pub(crate) fn find(&self, key: Key) -> Option<Arc<Node>> {
        self.get(*self.ids.get(&key)?)
    }

    /// Counts a lookup. `replaced` is a node of this key that stands for an older file.
    pub(crate) fn look_up(
        &mut self,
        key: Key,
        kind: FileType,
        replaced: Option<&Arc<Node>>,
    ) -> Arc<Node> {
        let id = self
            .ids
            .get(&key)
            .copied()
            .unwrap_or_else(|| self.free_id(key));
        let mut lookups = 1;
        if let Some((node, count)) = self.by_id.get_mut(&id) {
            *count += 1;
            if !replaced.is_some_and(|replaced| Arc::ptr_eq(replaced, node)) {
                return Arc::clone(node);
            }
            lookups = *count;
            self.weight -= weight(node);
        }
        self.generations += 1;
        let node = Node::new(id, self.generations, key, kind);
        self.weight += weight(&node);
        self.added_since_pruning += weight(&node);
        self.ids.insert(key, id);
        self.by_id.insert(id, (Arc::clone(&node), lookups));
        node
    }

    /// A node's id is also its `st_ino`, so wherever it can be, it is the inode number below.
    fn free_id(&self, key: Key) -> INodeNo {
        let other_device = (key.device ^ self.root.key.device).rotate_left(40);
        let mut id = key.inode ^ other_device ^ (u64::from(key.is_stand_in) << 63);
        while id <= INodeNo::ROOT.0 || self.by_id.contains_key(&INodeNo(id)) {
            id = id.wrapping_add((1 << 62) + 1);
        }
        INodeNo(id)
    }

    /// Returns a node that is now forgotten, since closing its files may block.
    pub(crate) fn forget(&mut self, id: INodeNo, lookups: u64) -> Option<Arc<Node>> {
        let (_, count) = self.by_id.get_mut(&id)?;
        *count = count.saturating_sub(lookups);
        if *count > 0 {
            return None;
        }
        let (node, _) = self.by_id.remove(&id)?;
        self.ids.remove(&node.key);
        self.weight -= weight(&node);
        Some(node)
    }

    /// True once for each time that there have come to be too many.
    pub(crate) fn need_pruning(&mut self) -> bool {
        let is_due = self.weight > MOST && self.added_since_pruning > MOST / 2;
        if is_due {
            self.added_since_pruning = 0;
        }
        is_due
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FILE: FileType = FileType::RegularFile;

    fn key(device: u64, inode: u64) -> Key {
        Key {
            device,
            inode,
            is_stand_in: false,
        }
    }

    fn nodes() -> Nodes {
        Nodes::new(Node::new(INodeNo::ROOT, 0, key(7, 2), FileType::Directory))
    }

    #[test]
    fn a_file_has_its_inode_number_unless_that_is_taken() {
        let mut nodes = nodes();
        let keys = [
            key(7, 50),
            key(8, 50),
            key(7, 1),
            key(7, 0),
            key(7, 50 ^ (15 << 40)),
        ];
        let mut ids = Vec::from(keys.map(|key| nodes.look_up(key, FILE, None).id.0));
        assert_eq!(ids[0], 50);
        ids.extend([0, 1]);
        ids.sort_unstable();
        ids.dedup();
        assert_eq!(ids.len(), 7);
    }

    #[test]
    fn a_reused_number_gets_a_new_generation_and_keeps_the_count() {
        let mut nodes = nodes();
        let old = nodes.look_up(key(7, 50), FILE, None);
        let new = nodes.look_up(key(7, 50), FILE, Some(&old));
        assert!(new.id == old.id && new.generation != old.generation);
        assert!(nodes.forget(old.id, 1).is_none());
        assert!(nodes.forget(old.id, 1).is_some());
        assert!(nodes.find(key(7, 50)).is_none() && nodes.weight == 0);
    }
}
