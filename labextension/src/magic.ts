/** The %%isolate line at the top of a cell. */

import type { Cell } from '@jupyterlab/cells';

const MAGIC_LINE = /^\s*%%isolate(?=\s|$).*\n?/;

/** The line that was removed from each cell, so that its options come back when the cell is isolated again. */
const removedLines = new WeakMap<Cell, string>();

export function isIsolated(cell: Cell): boolean {
  return cell.model.type === 'code' && MAGIC_LINE.test(cell.model.sharedModel.getSource());
}

export function setIsolated(cell: Cell, on: boolean): void {
  if (cell.model.type !== 'code' || cell.model.getMetadata('editable') === false) {
    return;
  }
  const text = cell.model.sharedModel;
  const line = MAGIC_LINE.exec(text.getSource())?.[0];
  if (on && !line) {
    text.updateSource(0, 0, `${removedLines.get(cell) ?? '%%isolate'}\n`);
  } else if (!on && line) {
    removedLines.set(cell, line.trim());
    text.updateSource(0, line.length, '');
  }
}
