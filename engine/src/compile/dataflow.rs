//! What the passes rewrite: a graph's values and ops, without its weights.

use jumar_devices::{Access, Carried, Graph, GraphResult, Node, Op, Resource, Subgraph, Value, ValueId};

/// Ops in an order in which they can run. One op writes each value that is no input, and later ones may update it in place.
#[derive(Clone, Debug)]
pub struct Dataflow {
    pub values: Vec<Value>,
    pub nodes: Vec<Node>,
    pub inputs: Vec<Carried>,
    pub results: Vec<GraphResult>,
}

impl Dataflow {
    pub fn of(graph: &Graph, part: &Subgraph) -> Self {
        let Subgraph { nodes, inputs, results, .. } = part.clone();
        Self { values: graph.values.clone(), nodes, inputs, results }
    }

    pub fn value(&self, id: ValueId) -> &Value {
        &self.values[id.index()]
    }

    pub fn value_mut(&mut self, id: ValueId) -> &mut Value {
        &mut self.values[id.index()]
    }

    /// Declares a value that is like `id` but for what `change` does to it.
    pub fn derive(&mut self, id: ValueId, change: impl FnOnce(&mut Value)) -> ValueId {
        let mut value = self.value(id).clone();
        change(&mut value);
        self.values.push(value);
        ValueId::new(self.values.len() - 1)
    }

    pub fn push(&mut self, op: Op, layer: Option<usize>) {
        self.nodes.push(Node::new(op, layer));
    }

    /// For each value, the last node that touches it. The results are read after all nodes.
    pub fn last_uses(&self) -> Vec<usize> {
        let mut last = vec![0; self.values.len()];
        for (index, node) in self.nodes.iter().enumerate() {
            for (value, _) in operands(&node.op) {
                last[value.index()] = index;
            }
        }
        for result in &self.results {
            last[result.value().index()] = self.nodes.len();
        }
        last
    }

    /// Forgets the values that no op names, and numbers the rest in order of appearance.
    pub fn drop_unused_values(&mut self) {
        let old = std::mem::take(&mut self.values);
        let mut renamed = vec![None; old.len()];
        let mut rename = |id: &mut ValueId| {
            *id = *renamed[id.index()].get_or_insert_with(|| {
                self.values.push(old[id.index()].clone());
                ValueId::new(self.values.len() - 1)
            });
        };
        for node in &mut self.nodes {
            for (id, _) in node.op.operands_mut() {
                rename(id);
            }
        }
        for result in &mut self.results {
            rename(result.value_mut());
        }
        let kept = |input: &Carried| Some(Carried { value: renamed[input.value.index()]?, ..*input });
        self.inputs = self.inputs.iter().filter_map(kept).collect();
    }
}

/// The values that an op touches, inputs first.
pub fn operands(op: &Op) -> impl Iterator<Item = (ValueId, Access)> + use<> {
    op.accesses().into_iter().filter_map(|(resource, access)| match resource {
        Resource::Value(value) => Some((value, access)),
        Resource::Store(_) => None,
    })
}
