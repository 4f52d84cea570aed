import { blackBox } from './black-box';
import { buttons } from './buttons';
import { isolate } from './isolate';
import { outputs } from './outputs';

export default [blackBox, buttons, isolate, outputs];
