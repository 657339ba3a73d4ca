// The groups of a GRPO step, and one group as a tree.

import { get, live, url } from "./api.js";
import { fill, h, svg } from "./dom.js";
import { badge, command, counted, empty, entry, heading, notice, outcome, select, short, signed, table } from "./parts.js";

const ROW = 34;
const ENTRIES_SHOWN = 2;

export function groups(main, place) {
  const [top, choosers, list] = [h("div"), h("form.choosers"), h("div")];
  fill(main, top, choosers, list);
  return live("groups", place, ({ runs, run, steps, step, agreement, unfinished, groups }) => {
    fill(top, heading("Groups", "GRPO tries each task several times, and moves the model toward the attempts that earned more."));
    if (!runs.length) {
      return fill(list, empty("This store has no rollouts of GRPO", h("p", "A recipe keeps them in its run's folder. By hand, give a store:"),
        command("tracegym train grpo --model runs/sft --benchmark minictf --out runs/grpo --store traces.db")));
    }
    if (!choosers.contains(document.activeElement)) {
      const names = runs.map((each) => [each.key, each.name]);
      const chooser = select("run", names, run);
      chooser.addEventListener("change", () => (choosers.step.disabled = true));
      fill(choosers, h("label", { hidden: runs.length < 2 }, "Training", chooser), h("label", "Step", select("step", steps, step)), h("button", "Show"));
    }
    const solved = (group) => group.outcomes.filter((each) => each >= 1).length;
    const dot = (each) => h(each == null ? "i.unscored" : each >= 1 ? "i.solved" : "i");
    const columns = [
      [`Task at training step ${step}`, "main", (group) => group.key ? h("a", { href: url("/group", { id: group.key }) }, group.task) : h("i.quiet", "Its rollouts were deleted")],
      ["Rollouts", "wide-only", (group) => h("div.dots", { "aria-hidden": "true" }, group.outcomes.map(dot))],
      [agreement ? "Agreed" : "Solved", "number", (group) => `${solved(group)} of ${group.outcomes.length}`],
      ["Mean reward", "number wide-only", (group) => short(group.mean)],
      ["Rewards", null, ({ mixed }) => (mixed == null ? h("span.quiet", "–") : mixed ? badge("mixed", "live") : badge("all alike"))],
    ];
    fill(list, unfinished && notice("The trainer has not finished this step."), h("div.card.flush.list", table(columns, groups)));
  });
}

export async function group(main, place) {
  const found = await get("group", place);
  const { run, step, task, why_no_advantages, rollouts, root } = found;
  const weighed = !why_no_advantages;
  const mean = (members, name) => {
    const known = members.map((at) => rollouts[at][name]).filter((each) => each != null);
    return known.length ? known.reduce((a, b) => a + b) / known.length : null;
  };
  const ofForks = found.settings.advantages === "tree";
  /** All who had come as far as these, before they parted. */
  const before = (members, node = root) => {
    const further = node.children.find((each) => each.members.length > members.length && each.members.includes(members[0]));
    return further ? before(members, further) : node.members;
  };
  const credit = (members) => {
    const own = mean(members, "advantage");
    return ofForks && own != null ? own - mean(before(members), "advantage") : own;
  };
  const tone = (members) => {
    const value = weighed ? credit(members) : mean(members, "outcome") - mean(root.members, "outcome");
    return value > 1e-6 ? "up" : value < -1e-6 ? "down" : "level";
  };
  const solved = rollouts.filter((each) => each.outcome >= 1).length;
  const about = [`${counted(rollouts.length, "rollout")} at training step ${step}, of which ${solved} ${rollouts.some((each) => each.agreement) ? "agreed with the recording" : "solved the task"}. `, h("a", { href: url("/groups", { run, step }) }, "All groups of this step")];
  const tools = { rollouts, mean, credit, tone };
  fill(main,
    heading(task, about),
    !weighed && notice(`${why_no_advantages} So the advantages are not known, and branches are coloured by their outcome.`),
    weighed && rollouts.every((each) => !each.advantage) && notice("Every rollout earned the same, so this group gave GRPO nothing to choose between."),
    h("section.card",
      h("h3", "Where the rollouts parted"),
      h("p.quiet.small", `Time runs to the right, and a thicker line is more rollouts. The advantage compares a reward with ${ofForks ? "that of all who had come as far" : "the group's"}: GRPO pushed toward the green branches, and away from the red.`),
      map(root, tools),
    ),
    weighed && arithmetic(found),
    h("h2", "What each branch did"),
    root.children.length > 0 && h("p.quiet.small", "The marked text begins where a branch left the others."),
    h("ul.tree", branch(root, tools)),
  );
}

/** How each reward became an advantage. */
function arithmetic({ rollouts, weights, mean, deviation, settings, recomputed }) {
  const [named, exact] = [Object.entries(weights), (number) => (number == null ? "–" : String(Number(number.toPrecision(4))))];
  const spread = settings.scale_rewards ? (name) => ` / (${name} + 0.0001)` : () => "";
  const columns = [
    ["Rollout", "name", (at) => (rollouts[at].key ? h("a", { href: url("/transcript", { id: rollouts[at].key }) }, `Rollout ${at + 1}`) : [`Rollout ${at + 1} `, badge("deleted")])],
    ...(named.length > 1 ? named : []).map(([name]) => [name, "number quiet", (at) => exact(rollouts[at].components?.[name])]),
    ["Reward", "number", (at) => (rollouts[at].reward == null ? badge("left out", "warn", "It lacks a reward.") : exact(rollouts[at].reward))],
    ["Advantage", "number", (at) => (rollouts[at].advantage == null ? "–" : h("b", signed(rollouts[at].advantage, 3)))],
  ];
  return [
    h("h2", "From rewards to advantages"),
    h(`section.card.flush.arithmetic${named.length > 1 ? ".stacks" : ""}`,
      h("div.formula",
        h("p.mono", `reward = ${named.map(([name, weight]) => `${weight} × ${name}`).join(" + ")}`),
        h("p.mono", `advantage = (reward − mean)${spread("deviation")}`),
        h("p.quiet.small", `The mean is ${exact(mean)}, and the deviation ${exact(deviation)}. `,
          recomputed ? "This training did not store its advantages, so they are computed again from its rewards." : "These are the numbers that the trainer used.",
          settings.advantages === "tree" && " It shared each advantage out among the tokens at which that rollout parted from others."),
      ),
      table(columns, [...rollouts.keys()]),
    ),
  ];
}

const anchor = (members) => `branch-${members.map((at) => at + 1).join("-")}`;

/** The tree in outline. Rollouts that are the same to the end share a row. */
function map(root, { rollouts, mean, credit, tone }) {
  const length = (node) => (node === root ? 1 : node.entries.length);
  const depth = (node) => length(node) + Math.max(0, ...node.children.map(depth));
  const [x, shapes, rows] = [(at) => `${(100 * at) / depth(root)}%`, [], []];
  const line = (members, x1, y1, x2, y2) =>
    svg("line", { x1: x(x1), y1, x2: x(x2), y2, "data-tone": tone(members), "stroke-width": 1.5 + (5 * (members.length - 1)) / rollouts.length });
  function place(node, start) {
    const end = start + length(node);
    const parts = [...node.children.map((child) => [child.members, place(child, end)])];
    if (node.ended.length) {
      const y = ROW * (rows.push({ members: node.ended, target: anchor(node.members) }) - 0.5);
      shapes.unshift(svg("line", { class: "leader", x1: x(end), x2: "100%", y1: y, y2: y }));
      shapes.push(svg("circle", { cx: x(end), cy: y, r: 5.5, "data-tone": tone(node.ended) }));
      parts.push([node.ended, y]);
    }
    const y = (parts[0][1] + parts.at(-1)[1]) / 2;
    parts.sort((a, b) => Math.abs(b[1] - y) - Math.abs(a[1] - y));
    shapes.push(...parts.map(([members, to]) => line(members, end, y, end, to)), line(node.members, start, y, end, y));
    return y;
  }
  place(root, 0);
  const label = ({ members, target }) => {
    const [reward, advantage] = [mean(members, "reward"), credit(members)];
    return h("li", { "data-tone": tone(members) },
      h("a", { href: `#${target}` }, members.length > 1 ? `${members.length} the same` : `Rollout ${members[0] + 1}`),
      outcome(rollouts[members[0]]).find(Boolean),
      reward != null && [h("span.quiet.wide-only", `reward ${short(reward)}`), h("b", { title: "advantage" }, signed(advantage))],
    );
  };
  return h("div.map", svg("svg", { height: ROW * rows.length, "aria-hidden": "true" }, shapes), h("ol", rows.map(label)));
}

function branch(node, tools) {
  const { rollouts, mean, credit, tone } = tools;
  const [isRoot, advantage] = [node.shared == null, credit(node.members)];
  const all = node.entries.map((each, at) => entry(each.kind, each.text, each.name, at ? null : node.shared));
  const asked = isRoot ? Math.max(0, node.entries.findIndex((each) => each.kind === "user")) : 0;
  const folded = (some, words) => some.length > 0 && h("details", h("summary", words), some);
  // The start of a branch is shown, and what was seen last before it parts.
  const [from, to] = [asked + (isRoot ? 1 : ENTRIES_SHOWN), all.length - (node.children.length ? ENTRIES_SHOWN : 0)];
  const [cut, resume] = to - from > 1 ? [from, to] : [all.length, all.length];
  const who = `Rollout${node.members.length > 1 ? "s" : ""} ${node.members.map((at) => at + 1).join(", ")}`;
  const alike = Map.groupBy(node.ended, (at) => [rollouts[at].status, rollouts[at].outcome, rollouts[at].reward].join());
  const ending = (members) => h("div.row.ending",
    outcome(rollouts[members[0]]),
    mean(members, "reward") != null && h("span.quiet", `reward ${short(mean(members, "reward"))}`),
    members.map((at) => h("a", { href: url("/transcript", { id: rollouts[at].key }) }, `Transcript ${at + 1}`)),
  );
  return h("li",
    h("section.card.branch", { id: anchor(node.members), "data-tone": tone(node.members) },
      h("div.row", h("b", isRoot ? "What all had in common" : who), !isRoot && h("span.quiet", `from step ${node.entries[0].step}`),
        !isRoot && advantage != null && h("span.end", `${node.members.length > 1 ? "mean " : ""}advantage ${signed(advantage)}`)),
      folded(all.slice(0, asked), "The instructions and tools"), all.slice(asked, cut), folded(all.slice(cut, resume), `${resume - cut} more`), all.slice(resume),
      [...alike.values()].map(ending),
    ),
    node.children.length > 0 && h("ul", node.children.map((child) => branch(child, tools))),
  );
}
