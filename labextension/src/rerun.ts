/** "Re-run isolated" in the black box's report. The report stays, and other cells run only if the user agrees. */

import { Dialog, showDialog } from '@jupyterlab/apputils';
import { type Cell, CodeCell } from '@jupyterlab/cells';
import { NotebookActions, type NotebookPanel } from '@jupyterlab/notebook';

import { loadExtension } from './isolate';
import { setIsolated } from './magic';

const MOST_NAMES = 8;
const NOTHING_KNOWN: Needs = { missing: [], ran: [] };

type IOutputModel = ReturnType<CodeCell['model']['outputs']['get']>;

/** What ipytriage/blackbox/needs.py answers. */
interface Needs {
  missing: string[];
  ran: boolean[];
}

/** The cells whose re-run has begun and not ended. */
const busy = new WeakSet<Cell>();

const sourceOf = (cell: Cell) => cell.model.sharedModel.getSource();

/** Asks which names the cell lacks. If the kernel cannot tell, as after a syntax error, the cell's run says why. */
async function askKernel(panel: NotebookPanel, cell: Cell, above: Cell[]): Promise<Needs> {
  const question = `"${encodeURIComponent(JSON.stringify([sourceOf(cell), above.map(sourceOf)]))}"`;
  const call = `__import__('importlib').import_module('ipytriage.blackbox.needs').answer(${question})`;
  const reply = await panel.sessionContext.session?.kernel?.requestExecute({
    code: '',
    silent: true,
    store_history: false,
    user_expressions: { needs: call },
  }).done;
  const needs = reply?.content.status === 'ok' ? reply.content.user_expressions.needs : undefined;
  const text = (needs as { data?: Record<string, string> } | undefined)?.data?.['text/plain'];
  return text ? (JSON.parse(text) as Needs) : NOTHING_KNOWN;
}

/** The cells that the user wants to run first, or null if nothing is to run. */
async function askUser(missing: string[], earlier: Cell[], trusted: boolean): Promise<Cell[] | null> {
  const names = missing.slice(0, MOST_NAMES).join(', ') + (missing.length > MOST_NAMES ? ' and more' : '');
  const cells = `${earlier.length} cell${earlier.length === 1 ? '' : 's'} above`;
  const offer = names && earlier.length > 0;
  const sentences = [
    !trusted && 'This notebook is not trusted, so read its code before you run it.',
    names && `The restarted kernel lacks what this cell uses: ${names}.`,
    offer && `You can first run the ${cells} that had run before, which repeats any side effects.`,
    names && !offer && 'Cancel, and first run the cells that define that.',
  ];
  const first = Dialog.okButton({ label: `Run ${cells} first` });
  const only = Dialog.createButton({ label: names ? 'Run only this cell' : 'Run this cell' });
  const { button } = await showDialog({
    title: 'Re-run isolated',
    body: sentences.filter(Boolean).join(' '),
    buttons: [Dialog.cancelButton(), only, ...(offer ? [first] : [])],
    defaultButton: 0,
  });
  return !button.accept ? null : button.label === first.label ? earlier : [];
}

function run(panel: NotebookPanel, cells: Cell[]): Promise<boolean> {
  const notebook = panel.content;
  notebook.deselectAll();
  notebook.activeCellIndex = notebook.widgets.indexOf(cells[0]);
  cells.slice(1).forEach(cell => notebook.select(cell));
  const done = NotebookActions.run(notebook, panel.sessionContext);
  notebook.deselectAll();
  return done;
}

/** Collapses the report to its headline, so that it does not push a newer report out of sight. */
function folded(html: string): string {
  const page = new DOMParser().parseFromString(html, 'text/html');
  const summary = document.createElement('summary');
  summary.textContent = `Before the restart: ${page.querySelector('.ipt-headline')?.textContent ?? 'its report'}`;
  summary.style.cssText = 'display:list-item;cursor:pointer';
  return `<details>${summary.outerHTML}${html}</details>`;
}

/** Running a cell clears its outputs, so the report is put back whenever they have been cleared. */
async function runKeepingReport(panel: NotebookPanel, cell: CodeCell, report: IOutputModel): Promise<void> {
  const outputs = cell.model.outputs;
  const all = () => Array.from({ length: outputs.length }, (_, index) => outputs.get(index));
  const { 'text/plain': text = '', 'text/html': given = '' } = report.data as Record<string, string>;
  // The run makes the cell trusted, which must not extend to an output that came with the notebook.
  const html = report.trusted ? given : panel.content.rendermime.sanitizer.sanitize(given);
  const copy = (shown: string) => ({
    output_type: 'display_data',
    data: { 'text/plain': text, 'text/html': shown },
    metadata: { ipytriage: { kind: 'report' } },
  });
  const place = () => all().findIndex(output => output === report || output.data['text/html'] === html);
  const restore = () => queueMicrotask(() => !cell.isDisposed && place() < 0 && outputs.add(copy(html)));

  outputs.changed.connect(restore);
  try {
    await run(panel, [cell]);
  } finally {
    outputs.changed.disconnect(restore);
  }
  const isReport = (output: IOutputModel) =>
    (output.metadata.ipytriage as { kind?: string })?.kind === 'report';
  if (place() >= 0 && all().filter(isReport).length > 1 && !html.startsWith('<details>')) {
    outputs.set(place(), copy(folded(html)));
  }
}

async function rerun(panel: NotebookPanel, cell: CodeCell, report: IOutputModel): Promise<void> {
  const widgets = panel.content.widgets;
  const hasRun = (other: Cell) => other instanceof CodeCell && other.model.executionCount !== null;
  const above = widgets.slice(0, widgets.indexOf(cell)).filter(hasRun);
  const needs = await askKernel(panel, cell, above);
  let missing = needs.missing;
  let earlier = above.filter((_, index) => !needs.ran[index]);
  // Someone else's notebook could give this button any label, so an untrusted notebook always asks.
  let trusted = cell.model.trusted;
  while (missing.length || !trusted) {
    const first = await askUser(missing, earlier, trusted);
    if (!first) {
      return;
    } else if (!first.length) {
      break;
    }
    if (!first.some(other => /^\s*%(re)?load_ext +ipytriage\b/m.test(sourceOf(other)))) {
      loadExtension(panel); // ipytriage has to be loaded before any cell starts CUDA.
    }
    if (!(await run(panel, first))) {
      return; // That cell shows its own error.
    }
    missing = (await askKernel(panel, cell, [])).missing;
    earlier = [];
    trusted = true;
  }
  if (!cell.isDisposed) {
    setIsolated(cell, true);
    await runKeepingReport(panel, cell, report);
  }
}

export function listenForRerun(panel: NotebookPanel): void {
  const onClick = (event: MouseEvent) => {
    const button =
      event.target instanceof Element ? event.target.closest('.ipt-report button.ipt-rerun') : null;
    const cell = button && panel.content.widgets.find(widget => widget.node.contains(button));
    if (!(cell instanceof CodeCell)) {
      return;
    }
    event.stopImmediatePropagation();
    const index = cell.outputArea.widgets.findIndex(widget => widget.node.contains(button));
    if (index >= 0 && !busy.has(cell)) {
      busy.add(cell);
      rerun(panel, cell, cell.model.outputs.get(index))
        .catch(console.warn)
        .finally(() => busy.delete(cell));
    }
  };
  panel.node.addEventListener('click', onClick, { capture: true });
}
