/**
 * The report's own buttons. They are plain HTML, which outlives the kernel and the sanitizer,
 * and the text that they insert or copy is the text that the report shows.
 */

import type { JupyterFrontEndPlugin } from '@jupyterlab/application';
import { Clipboard } from '@jupyterlab/apputils';
import type { Cell } from '@jupyterlab/cells';
import { INotebookTracker, type NotebookPanel } from '@jupyterlab/notebook';

const DOUBLE_CLICK_MS = 500;
const DOUBLE_CLICK_PIXELS = 5;

function closest(event: Event, selector: string): Element | null {
  return event.target instanceof Element ? event.target.closest(selector) : null;
}

function codeBeside(button: Element): string | undefined {
  const code = button.closest('.ipt-workaround')?.querySelector('.ipt-snippet, .ipt-command');
  return code?.textContent ?? undefined;
}

function select(panel: NotebookPanel, index: number): void {
  panel.content.activeCellIndex = index;
  panel.content.deselectAll();
}

function insertBelow(panel: NotebookPanel, cell: Cell, source: string): void {
  const index = panel.content.widgets.indexOf(cell) + 1;
  panel.model?.sharedModel.insertCell(index, { cell_type: 'code', source, metadata: { trusted: true } });
  select(panel, index);
  // A cell that is removed meanwhile cannot be scrolled to, and need not be.
  panel.content.scrollToItem(index).then(
    () => panel.content.activate(),
    () => undefined,
  );
}

function copy(button: Element, text: string): void {
  Clipboard.copyToSystem(text);
  button.textContent = 'Copied';
  setTimeout(() => (button.textContent = 'Copy'), 1500);
}

function onClick(panel: NotebookPanel, event: MouseEvent): void {
  const button = closest(event, '.ipt-report button');
  const cell = button && panel.content.widgets.find(widget => widget.node.contains(button));
  if (!button || !cell) {
    return;
  }
  const code = codeBeside(button);
  if (button.matches('.ipt-insert') && code) {
    insertBelow(panel, cell, code);
  } else if (button.matches('.ipt-copy') && code) {
    event.stopPropagation(); // The button has a handler of its own, for other front ends.
    copy(button, code);
  }
}

/** Drops the second click of a double click, because the first may have moved another button under the pointer. */
function ignoreDoubleClicks(): void {
  let first: MouseEvent | undefined;
  const filter = (event: MouseEvent) => {
    const isSecond =
      first &&
      Math.hypot(event.clientX - first.clientX, event.clientY - first.clientY) < DOUBLE_CLICK_PIXELS &&
      (event.detail > 1 || event.timeStamp - first.timeStamp < DOUBLE_CLICK_MS);
    if (isSecond) {
      event.preventDefault();
      event.stopPropagation();
    } else if (event.type === 'click') {
      // `detail` counts the clicks, and is 0 if the keyboard pressed the button.
      first = event.detail && closest(event, '.ipt-report button') ? event : undefined;
    }
  };
  for (const type of ['mousedown', 'mouseup', 'click', 'dblclick'] as const) {
    window.addEventListener(type, filter, { capture: true });
  }
}

/**
 * ipywidgets holds typed text back while the kernel handles an earlier key, but sends Enter and clicks at once,
 * so half a file name could be confirmed. This sends the text only when it is whole, just before Enter.
 */
function sendWholeAnswers(event: Event): void {
  const field = closest(event, '.ipt-prompt input');
  if (field && event.type === 'input') {
    event.stopPropagation();
  } else if (field && (event as KeyboardEvent).key === 'Enter') {
    field.dispatchEvent(new Event('change', { bubbles: true }));
  }
}

export const buttons: JupyterFrontEndPlugin<void> = {
  id: 'ipytriage:buttons',
  description: "Makes a report's Insert cell and Copy buttons work.",
  autoStart: true,
  requires: [INotebookTracker],
  activate: (_, tracker: INotebookTracker) => {
    const listen = (panel: NotebookPanel) => {
      panel.node.addEventListener('click', event => onClick(panel, event), { capture: true });
      panel.node.addEventListener('input', sendWholeAnswers, { capture: true });
      panel.node.addEventListener('keydown', sendWholeAnswers, { capture: true });
    };
    ignoreDoubleClicks();
    tracker.forEach(listen);
    tracker.widgetAdded.connect((_, panel) => listen(panel));
  },
};
